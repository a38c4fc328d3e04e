"""The engine for GGUF files: llama.cpp, through the C interface of `llama-cpp-python`."""
