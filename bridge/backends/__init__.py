"""From a graph to a plan that the C++ executor runs."""
