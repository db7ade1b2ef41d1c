"""Loading, frozen copies, sharding and servers."""
