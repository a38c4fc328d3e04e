"""The engine for large, quantised and mixture-of-experts models: vLLM, in a child process."""
