"""The task lifecycle: submission, waiting, approvals, cancellation and completion."""
