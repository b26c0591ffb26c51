#include "group.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>

#include "areas.h"
#include "core/fail.h"

namespace flatshard::python {
namespace {

thread_local int callback_depth = 0;

nb::object memory_view(std::span<const std::byte> bytes) {
  // Writable even to send, because torch has no read-only tensors.
  auto* data = reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data()));
  return nb::steal(PyMemoryView_FromMemory(data, std::ssize(bytes), PyBUF_WRITE));
}

nb::list message_list(std::span<const Message> messages) {
  nb::list list;
  for (const auto& [peer, bytes, channel] : messages) {
    list.append(nb::make_tuple(peer, memory_view(bytes), channel));
  }
  return list;
}

// Sends through a Python object, which it never releases: the group may outlive the interpreter.
class PythonGroup final : public ProcessGroup {
 public:
  explicit PythonGroup(nb::object transport)
      : rank_(nb::cast<int>(transport.attr("rank"))),
        size_(nb::cast<int>(transport.attr("size"))),
        node_ranks_(nb::cast<std::vector<int>>(transport.attr("node_ranks"))),
        shared_memory_(nb::cast<bool>(transport.attr("allows_shared_memory"))),
        transport_(transport.release()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::vector<int> node_ranks() const override { return node_ranks_; }
  bool allows_shared_memory() const override { return shared_memory_; }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    in_python([&] { transport_.attr("all_gather")(memory_view(mine), memory_view(all)); });
  }
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    in_python([&] { transport_.attr("exchange")(message_list(sends), message_list(receives)); });
  }
  [[noreturn]] void abort() override { std::_Exit(1); }

 private:
  template <class Work>
  static void in_python(Work work) {
    const CallbackScope scope;
    const nb::gil_scoped_acquire gil;
    try {
      work();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;  // Ctrl-C, on the main thread.
      fail("cannot reach the other ranks: {}", nb::str(error.value()).c_str());
    }
  }

  int rank_;
  int size_;
  std::vector<int> node_ranks_;
  bool shared_memory_;
  nb::handle transport_;
};

// Python must not own it. Finalizing MPI waits for every rank, so a failing process must skip that.
Group* join_launcher() {
  auto* group = new Group{join_job()};
  on_exit(
      [](int status, void* pointer) {
        if (status == 0) delete static_cast<Group*>(pointer);
      },
      group);
  return group;
}

ProcessGroup& ranks_of(const Group& group) {
  if (!group.ranks) fail("the group belongs to a job");
  return *group.ranks;
}

}  // namespace

CallbackScope::CallbackScope() { ++callback_depth; }
CallbackScope::~CallbackScope() { --callback_depth; }
bool CallbackScope::active() { return callback_depth > 0; }

void bind_group(nb::module_& module) {
  module.attr("HAS_MPI") = FLATSHARD_HAS_MPI != 0;
  nb::class_<Group>(module, "Group")
      .def_static("from_launcher", join_launcher, nb::rv_policy::reference)
      .def_static("from_transport",
                  [](nb::object transport) {
                    return Group{std::make_unique<PythonGroup>(std::move(transport))};
                  })
      .def_prop_ro("rank", [](const Group& group) { return ranks_of(group).rank(); })
      .def_prop_ro("size", [](const Group& group) { return ranks_of(group).size(); })
      .def_prop_ro("node_ranks", [](const Group& group) { return ranks_of(group).node_ranks(); })
      .def(
          "all_gather",
          [](const Group& group, const std::string& text) {
            return all_gather_text(ranks_of(group), text);
          },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace flatshard::python
