"""Why calls missed the prompt cache, inferred from the hashes, sizes and times in the ledger."""
