"""The three protocols as a server speaks them: a module that parses each request, and one that writes its reply."""
