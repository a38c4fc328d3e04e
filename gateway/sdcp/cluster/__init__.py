"""Running and operating a cluster: its settings, models, local supervisor, tools and checks."""
