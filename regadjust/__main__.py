from regadjust.cli import main

raise SystemExit(main())
