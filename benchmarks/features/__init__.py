"""Times every feature through the interface that its users call."""
