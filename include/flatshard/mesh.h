// Which ranks share one copy of the model, and which hold the same shard of different copies.
// These are plain values, safe to share between threads while nothing changes them.
#pragma once

#include <vector>

#include "flatshard/process_group.h"

namespace flatshard {

// Some of a job's ranks, as one of them sees it.
struct Team {
  std::vector<int> ranks;
  int index = 0;  // Of this rank in `ranks`.

  int size() const { return static_cast<int>(ranks.size()); }
};

// The ranks as a table: a row for each copy of the model, and a column for each shard.
struct Mesh {
  // Rows of consecutive ranks. `nodes` names each rank's node, by any numbers. Both throw unless
  // `replicas` divides the ranks.
  static Mesh in_rank_order(std::vector<int> nodes, int rank, int replicas = 1);
  // Rows that span as few nodes as they can, each with a node's ranks side by side.
  static Mesh by_node(std::vector<int> nodes, int rank, int replicas = 1);

  bool is_near(int rank) const { return nodes[rank] == nodes[shards.ranks[shards.index]]; }

  Team shards;    // This rank's row.
  Team replicas;  // This rank's column. Rank 0 is the first of its row and of its column.
  std::vector<int> nodes;
  // The row is made of runs of this many ranks, none of which crosses from one node to another.
  int run = 1;
};

// Each rank's node. Every rank calls it together. Ranks that may not share memory count as apart.
std::vector<int> nodes_of(ProcessGroup& group);

}  // namespace flatshard
