from accent_torch.cli import main

raise SystemExit(main())
