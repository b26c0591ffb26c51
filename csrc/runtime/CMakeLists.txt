flatshard_folder(runtime
  SOURCES adamw.cpp gather.cpp gradient_wire.cpp layout.cpp reduce.cpp runtime.cpp slot_pools.cpp
          visit_order.cpp weights.cpp)
