add_executable(recorded_step recorded_step.cpp)
target_link_libraries(recorded_step PRIVATE flatshard flatshard_internal)

add_executable(core_limits core_limits.cpp)
target_compile_options(core_limits PRIVATE -march=native -ffp-contract=fast)
