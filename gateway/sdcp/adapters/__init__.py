"""The real implementations of `sdcp.runtime.ports`: HTTP/2, etcd, Triton and the object store."""
