"""Works out results from a trace."""
