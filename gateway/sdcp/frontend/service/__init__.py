"""The life of a request, from its neutral form to an answer that is started, found or left."""
