//go:build !linux && !windows && !darwin

package topology

func probeSystem() (*Machine, error) {
	m := new(Machine)
	m.warn("this system's topology cannot be read; assuming one node and a core for each CPU")
	return m.finish(), nil
}
