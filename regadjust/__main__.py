from regadjust.commands.cli import main

raise SystemExit(main())
