package topology

import (
	"fmt"
	"slices"
)

// A Level is a kind of boundary between groups of CPUs.
type Level int

// The boundaries that [Machine.Domains] can follow.
const (
	ByNode    Level = iota
	ByPackage       // a domain may have several nodes
	ByL3            // an L3 that spans nodes is cut at their boundary
)

// A Domain is a group of CPUs that work on the same memory.
type Domain struct {
	CPUs    Set
	Nodes   Set // the local node of each of its CPUs
	Package int // index in [Machine.Packages] of its first CPU
	Workers int // threads that run here, which sets the domain's share of the work
}

// Domains groups the allowed CPUs, with one worker for each physical core.
func (m *Machine) Domains(by Level) []Domain {
	key := func(at place) place {
		switch by {
		case ByPackage:
			return place{pkg: at.pkg}
		case ByL3:
			return place{node: at.node, l3: at.l3}
		}
		return place{node: at.node}
	}
	var domains []Domain
	for _, cpus := range m.group(m.AllowedCPUs, key) {
		domains = append(domains, Domain{cpus, m.LocalNodes(cpus), m.locate()[cpus.First()].pkg, len(m.CoresOf(cpus))})
	}
	return domains
}

// Restrict returns a copy of m that is allowed only the given CPUs and nodes,
// of those that m is allowed. An empty set restricts nothing. The process's own
// affinity does not change.
func (m *Machine) Restrict(cpus, nodes Set) (*Machine, error) {
	r := *m
	if !cpus.Empty() {
		if r.AllowedCPUs = m.AllowedCPUs.Intersect(cpus); r.AllowedCPUs.Empty() {
			return nil, fmt.Errorf("topology: restrict to CPUs %v: only %v are allowed", cpus, m.AllowedCPUs)
		}
	}
	if !nodes.Empty() {
		if r.AllowedNodes = m.AllowedNodes.Intersect(nodes); r.MemoryNodes().Empty() {
			return nil, fmt.Errorf("topology: restrict to nodes %v: only %v are allowed and have memory", nodes, m.MemoryNodes())
		}
	}
	if r.MemoryNodes() != m.MemoryNodes() {
		r.narrowed, r.index = true, new(lazyIndex)
	}
	return &r, nil
}

// Partition cuts the allowed CPUs into n disjoint parts, for n replicas or
// ranks on one host. It cuts between packages before it cuts between nodes, L3
// caches, cores and at last threads, so parts may differ in size. Each part is
// allowed the local nodes of its CPUs and an n'th of the CPU quota.
func (m *Machine) Partition(n int) ([]*Machine, error) {
	if cpus := m.AllowedCPUs.Len(); n < 1 || n > cpus {
		return nil, fmt.Errorf("topology: cannot make %d parts of %d allowed CPUs", n, cpus)
	}
	var parts []*Machine
	for _, cpus := range m.cut(m.AllowedCPUs, n) {
		part, err := m.Restrict(cpus, m.LocalNodes(cpus))
		if err != nil {
			return nil, err
		}
		part.CPUQuota /= float64(n)
		parts = append(parts, part)
	}
	return parts, nil
}

// cut splits cpus into n parts at the widest boundary within them.
func (m *Machine) cut(cpus Set, n int) []Set {
	if n == 1 {
		return []Set{cpus}
	}
	groups := m.widestGroups(cpus)
	cores := make([]int, len(groups))
	total := 0
	for i, g := range groups {
		cores[i] = len(m.CoresOf(g))
		total += cores[i]
	}
	var parts []Set
	if n <= len(groups) {
		// Join neighbours until a part has its share of what is left.
		for left := n; left > 0; left-- {
			k, sum := 1, cores[0]
			for k <= len(groups)-left && (2*sum+cores[k])*left <= 2*total {
				sum += cores[k]
				k++
			}
			parts = append(parts, unionOf(groups[:k]))
			groups, cores, total = groups[k:], cores[k:], total-sum
		}
		return parts
	}
	// Each further part goes to the group whose parts then stay largest.
	shares := slices.Repeat([]int{1}, len(groups))
	for range n - len(groups) {
		best := -1
		for i, g := range groups {
			if shares[i] < g.Len() && (best < 0 || cores[i]*(shares[best]+1) > cores[best]*(shares[i]+1)) {
				best = i
			}
		}
		shares[best]++
	}
	for i, g := range groups {
		parts = append(parts, m.cut(g, shares[i])...)
	}
	return parts
}

// widestGroups returns the coarsest grouping that divides cpus, which has at
// least two members. Packages and nodes may nest either way.
func (m *Machine) widestGroups(cpus Set) []Set {
	best := groupBy(cpus, func(cpu int) int { return cpu })
	for _, key := range []func(place) place{
		func(at place) place { return place{core: at.core} },
		func(at place) place { return place{pkg: at.pkg, node: at.node, l3: at.l3} },
		func(at place) place { return place{pkg: at.pkg} },
		func(at place) place { return place{node: at.node} },
	} {
		if groups := m.group(cpus, key); len(groups) > 1 && len(groups) <= len(best) {
			best = groups
		}
	}
	return best
}
