from .edges.command import main

raise SystemExit(main())
