package topology

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"slices"
	"strings"
)

// Probe describes the running machine and this process's share of it.
func Probe() (*Machine, error) {
	m, err := probeSystem()
	if err != nil {
		return nil, err
	}
	m.live = true
	return m, nil
}

// ProbeFS describes the Linux machine whose root is fsys: a live system or a
// capture that holds sys/ and proc/. With no /sys at all the machine has one
// node and the CPUs that Go sees. The result is not [Machine.Live].
func ProbeFS(fsys fs.FS) (*Machine, error) { return probeFS(fsys, Set{}) }

func probeFS(fsys fs.FS, affinity Set) (*Machine, error) {
	if fsys == nil {
		return nil, errors.New("topology: no file system to probe")
	}
	if _, err := fs.Stat(fsys, "."); err != nil {
		return nil, fmt.Errorf("topology: %w", err)
	}
	p := &prober{files: files{fsys}, Machine: &Machine{files: files{fsys}}, affinity: affinity}
	if affinity.Empty() {
		p.affinity = p.status("Cpus_allowed_list")
	}
	if err := p.readCPUs(); err != nil {
		return nil, err
	}
	p.readCaches()
	p.readKinds()
	if err := p.readNodes(); err != nil {
		return nil, err
	}
	p.readTHP()
	p.readLimits()
	return p.finish(), nil
}

// A prober fills in a Machine from Linux's files.
type prober struct {
	files
	*Machine

	// affinity is the process's, if known. The kernel's own answer is better than
	// /proc's, which may be missing and may include offline CPUs.
	affinity Set
}

// warn records a warning, once, and only so many that a damaged capture of a
// large machine stays readable.
func (m *Machine) warn(format string, args ...any) {
	if w := fmt.Sprintf(format, args...); len(m.Warnings) < 32 && !slices.Contains(m.Warnings, w) {
		m.Warnings = append(m.Warnings, w)
	}
}

// finish supplies what a source left out and establishes Machine's invariants.
func (m *Machine) finish() *Machine {
	if m.CPUs.Empty() {
		m.CPUs = span(0, runtime.NumCPU())
	}
	if m.Packages == nil {
		m.Packages = []Set{m.CPUs}
	}
	if m.Cores == nil {
		m.Cores = groupBy(m.CPUs, func(cpu int) int { return cpu })
	}
	if m.Nodes == nil {
		m.Nodes = []Node{{CPUs: m.CPUs, Memory: -1, Tier: -1}}
	}
	if len(m.Nodes) == 1 {
		m.Distances = nil
	}
	if m.AllowedCPUs.Empty() {
		m.AllowedCPUs = m.CPUs
	}
	if m.MemoryNodes().Empty() {
		m.AllowedNodes = m.nodesWhere(func(Node) bool { return true })
	}
	byFirst := func(a, b Set) int { return a.First() - b.First() }
	slices.SortFunc(m.Packages, byFirst)
	slices.SortFunc(m.Cores, byFirst)
	slices.SortStableFunc(m.Caches, func(a, b Cache) int {
		return cmp.Or(byFirst(a.CPUs, b.CPUs), a.Level-b.Level, strings.Compare(string(a.Type), string(b.Type)))
	})
	m.index = new(lazyIndex)
	return m
}
