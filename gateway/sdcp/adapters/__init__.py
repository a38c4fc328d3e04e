"""The real ends of `sdcp.ports`: HTTP/2, etcd and Triton."""
