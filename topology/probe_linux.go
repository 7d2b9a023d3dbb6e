package topology

import "github.com/nearmem/nearmem/internal/sys"

func probeSystem() (*Machine, error) {
	cpus, _ := sys.Affinity() // Where the call is denied, the files may still tell.
	return probeFS(sys.DirFS("/"), SetOf(cpus...))
}
