flatshard_folder(runtime
  SOURCES gather.cpp gradient_wire.cpp layout.cpp matrix_owners.cpp muon.cpp muon_rounds.cpp
          optimizer.cpp orthogonalizer.cpp reduce.cpp runtime.cpp slot_pools.cpp visit_order.cpp
          weights.cpp)
