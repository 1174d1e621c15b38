"""PDFs and text files as the input of a task: loading them, and choosing the form in which a model gets them."""
