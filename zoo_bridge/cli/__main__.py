from zoo_bridge.cli import main

raise SystemExit(main())
