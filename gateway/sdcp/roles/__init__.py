"""The four roles: async orchestration over the interfaces in `sdcp.runtime.ports`."""
