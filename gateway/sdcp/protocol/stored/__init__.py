"""The formats that are kept in etcd and the object store. docs/storage.md describes them."""
