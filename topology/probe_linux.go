package topology

import "github.com/nearmem/nearmem/internal/sys"

func probeSystem() (*Machine, error) { return ProbeFS(sys.DirFS("/")) }
