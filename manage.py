#!/usr/bin/env python
from kernova_site.cli import main

if __name__ == "__main__":
    main()
