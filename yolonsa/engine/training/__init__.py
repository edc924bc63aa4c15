"""The step loop of one stage, with its optimisers, callbacks and process group."""
