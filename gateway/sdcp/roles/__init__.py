"""The four roles: async orchestration over the interfaces in `sdcp.ports`."""
