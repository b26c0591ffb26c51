flatshard_test(train SOURCES mesh_test.cpp values_test.cpp)
