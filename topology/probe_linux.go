package topology

import "os"

func probeSystem() (*Machine, error) { return ProbeFS(os.DirFS("/")) }
