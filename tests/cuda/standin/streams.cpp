// The CUDA runtime's streams, events and graphs, with its rules on capture.
#include "cuda/standin/streams.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "cuda/standin/rules.h"
#include "cuda/standin/worker.h"

namespace standin = flatshard::standin;
using standin::refuse;

// NOLINTBEGIN(readability-identifier-naming): the runtime's headers declare these names.

// A captured stream is a lane. A node runs after the one before it in its lane and after `follows`.
struct CUgraph_st {
  struct Node {
    size_t lane;
    std::set<size_t> follows;
    standin::Work work;
  };
  std::vector<Node> nodes;
  size_t lanes = 0;
};

namespace {

struct Recording {
  CUgraph_st graph;
  std::vector<cudaStream_t> streams;
  bool spoiled = false;
};

// Where a stream or an event stands in a capture.
struct Position {
  std::shared_ptr<Recording> recording;
  std::set<size_t> follows = {};  // The nodes that the next one will wait for.
};

}  // namespace

struct CUstream_st {
  int device = standin::current_device();
  Position position;
  standin::Worker worker;
};

struct CUevent_st {
  int device = standin::current_device();
  Position position;
  standin::Signal signal;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  std::vector<standin::Worker> lanes{graph.lanes};
};

// NOLINTEND(readability-identifier-naming)

namespace {

thread_local Recording* own_recording = nullptr;
std::mutex all_streams_mutex;
std::set<cudaStream_t> all_streams;

Recording* recording_of(cudaStream_t stream) {
  return stream != nullptr ? stream->position.recording.get() : nullptr;
}

cudaError_t spoil(Recording& recording, cudaError_t status, const char* why) {
  recording.spoiled = true;
  return refuse(status, why);
}

// Whether the origin comes after every node.
bool is_joined(const CUgraph_st& graph, std::set<size_t> reached) {
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    if (!reached.contains(i)) return false;
    reached.insert(graph.nodes[i].follows.begin(), graph.nodes[i].follows.end());
  }
  return true;
}

}  // namespace

cudaError_t standin::submit(cudaStream_t stream, Work work) {
  if (stream == nullptr) {
    work();
  } else if (stream->device != current_device()) {
    return refuse(cudaErrorInvalidResourceHandle, "the stream's device is not current");
  } else if (Recording* recording = recording_of(stream)) {
    auto& nodes = recording->graph.nodes;
    const size_t lane = std::ranges::find(recording->streams, stream) - recording->streams.begin();
    nodes.push_back(
        {lane, std::exchange(stream->position.follows, {nodes.size()}), std::move(work)});
  } else {
    stream->worker.push(std::move(work));
  }
  return cudaSuccess;
}

cudaError_t standin::forbid_in_capture() {
  if (own_recording == nullptr) return cudaSuccess;
  return spoil(*own_recording, cudaErrorStreamCaptureUnsupported, "a call that a capture forbids");
}

bool standin::is_capturing(cudaStream_t stream) { return recording_of(stream) != nullptr; }

bool standin::same_capture(cudaEvent_t event, cudaStream_t stream) {
  return event->position.recording.get() == recording_of(stream);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  if (flags != cudaStreamNonBlocking) {
    return refuse(cudaErrorInvalidValue, "a stream would wait for the default stream");
  }
  const std::scoped_lock lock(all_streams_mutex);
  all_streams.insert(*stream = new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::unique_ptr<CUstream_st> doomed(stream);
  const std::scoped_lock lock(all_streams_mutex);
  all_streams.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t status = standin::forbid_in_capture(); status != cudaSuccess) return status;
  if (stream != nullptr) stream->worker.mark().wait();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t status = standin::forbid_in_capture(); status != cudaSuccess) return status;
  std::vector<standin::Signal> ends;
  {
    const std::scoped_lock lock(all_streams_mutex);
    for (cudaStream_t stream : all_streams) {
      if (stream->device == standin::current_device()) ends.push_back(stream->worker.mark());
    }
  }
  std::ranges::for_each(ends, standin::await);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != (stream != nullptr ? stream->device : standin::current_device())) {
    return refuse(cudaErrorInvalidResourceHandle, "the event is of another device");
  }
  const bool queued = stream != nullptr && recording_of(stream) == nullptr;
  event->position = stream != nullptr ? stream->position : Position{};
  event->signal = queued ? stream->worker.mark() : standin::Signal{};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (const cudaError_t status = standin::forbid_in_capture(); status != cudaSuccess) return status;
  if (event->position.recording) return refuse(cudaErrorCapturedEvent, "the event was captured");
  standin::await(event->signal);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  Recording* mine = recording_of(stream);
  Recording* theirs = event->position.recording.get();
  if (mine != nullptr && mine != theirs) {
    return spoil(*mine, cudaErrorStreamCaptureIsolation, "a capture waits for work outside it");
  }
  if (theirs == nullptr) {
    stream != nullptr ? stream->worker.wait_for(event->signal) : standin::await(event->signal);
    return cudaSuccess;
  }
  if (theirs->streams.empty() || stream == nullptr) {
    return refuse(cudaErrorInvalidValue, "work outside a capture waits for an event of it");
  }
  if (mine == nullptr) theirs->streams.push_back(stream);
  stream->position.recording = event->position.recording;
  stream->position.follows.insert(event->position.follows.begin(), event->position.follows.end());
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr || own_recording != nullptr) return cudaErrorStreamCaptureUnsupported;
  stream->position = {std::make_shared<Recording>()};
  own_recording = recording_of(stream);
  own_recording->streams = {stream};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (own_recording == nullptr || own_recording->streams.front() != stream) {
    return refuse(cudaErrorStreamCaptureUnmatched, "a capture ends where it did not begin");
  }
  own_recording = nullptr;
  const auto [recording, last] = stream->position;
  recording->graph.lanes = recording->streams.size();
  for (cudaStream_t member : std::exchange(recording->streams, {})) member->position = {};
  if (recording->spoiled) return cudaErrorStreamCaptureInvalidated;
  if (!is_joined(recording->graph, last)) {
    return refuse(cudaErrorStreamCaptureUnjoined, "a captured stream has not rejoined the origin");
  }
  *graph = new CUgraph_st(std::move(recording->graph));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

// Only the captured edges order the lanes, so a missing wait is still a race.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return standin::submit(stream, [executable] {
    std::vector<standin::Signal> done;
    for (const CUgraph_st::Node& node : executable->graph.nodes) {
      standin::Worker& lane = executable->lanes[node.lane];
      for (const size_t earlier : node.follows) lane.wait_for(done[earlier]);
      lane.push(node.work);
      done.push_back(lane.mark());
    }
    for (standin::Worker& lane : executable->lanes) lane.mark().wait();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
