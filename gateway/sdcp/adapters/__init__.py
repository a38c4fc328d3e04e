"""The real ends of `sdcp.runtime.ports`: HTTP/2, etcd and Triton."""
