# llama-cpp-python also compiles the helpers of llama.cpp's programs and its code for images. We
# call neither, and they take more than half of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

# GCC 12 takes the set-up of AMX's tiles for dead stores and drops it, so that `--repack` would end
# in an illegal instruction.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND PROJECT_NAME STREQUAL llama_cpp)
    set(GGML_SOURCES ${CMAKE_SOURCE_DIR}/vendor/llama.cpp/ggml/src)
    cmake_language(DEFER CALL set_source_files_properties ${GGML_SOURCES}/ggml-cpu/amx/mmq.cpp
        DIRECTORY ${GGML_SOURCES} PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
endif()
