"""Step 4: keep the leading components (`rank`), and fix their signs (`spectrum`)."""
