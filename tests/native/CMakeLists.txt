if(FOVEAL_PYTHON)
  # Its own supported_kernels() keeps the linker from taking the one in the library.
  nanobind_add_module(faulty NB_SUPPRESS_WARNINGS faulty.cpp $<TARGET_OBJECTS:_native>)
  target_link_libraries(faulty PRIVATE core)
endif()

# Static, so that an emulator needs no libraries of the other architecture.
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE core -static -pthread)

add_executable(pool_test pool/main.cpp pool/harness.cpp pool/kernels.cpp)
target_link_libraries(pool_test PRIVATE core)
