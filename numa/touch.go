package numa

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"

	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/mmap"
	"github.com/nearmem/nearmem/topology"
)

// touchAndVerify commits by first touch, and checks the outcome by what the
// range gained on each node, which is all that numa_maps can tell.
func (c *commit) touchAndVerify(off, n int) error {
	c.asked = map[int]int64{}
	before, unverified := c.census(off, n)
	if unverified != nil && c.policy.kind == on {
		return unverified
	}
	if err := commitFunc(c.mem, off, n, c.piece); err != nil {
		return err
	}
	after, err := c.census(off, n)
	missing := astray(c.asked, before, after)
	if err = cmp.Or(unverified, err); err != nil && c.policy.kind != on {
		missing, err = Location{Nodes: c.asked}.known(), nil // Unverified bytes count as spilled.
	}
	if err == nil && missing > 0 && c.policy.kind == on {
		err = fmt.Errorf("commit %s: %w: first touch left %s off node %d, which is full, perhaps of page cache, or has no usable CPU; "+
			"allow mbind (CAP_SYS_NICE under Docker), or use numa.Prefer to spill", units.Bytes(n), ErrNoMemory, units.Bytes(missing), c.nodes[0])
	}
	if err != nil {
		base := sys.Addr(c.Bytes())
		for _, b := range c.fresh {
			lo := int(sys.Addr(b) - base)
			err = errors.Join(err, c.mem.Release(lo, min(len(b), len(c.Bytes())-lo)))
		}
		return err
	}
	c.spilled.Store(missing)
	return nil
}

// census counts the resident bytes on each node, of at least the given range.
func (c *commit) census(off, n int) (at Location, err error) {
	b := c.pages(off, n)
	if runtime.GOOS == "windows" {
		at, err = askPages(b)
	} else {
		// numa_maps counts by mapping, and NUMA balancing may be moving the rest of this one.
		if huge := sys.HugeSize(); c.mem.Pages() == mmap.Transparent { // A boundary inside a huge page would split it.
			lo := units.RoundDown(off, huge)
			b = c.pages(lo, min(units.RoundUp(off+n, huge), len(c.Bytes()))-lo)
		}
		if sys.SetApart(b, true) == nil {
			defer sys.SetApart(b, false) //nolint:errcheck // It costs a mapping at worst.
		} else {
			b = c.pages(0, len(c.Bytes()))
		}
		at, err = censusOf(b)
	}
	if err != nil {
		return at, fmt.Errorf("placement cannot be verified: %w", err)
	}
	return at, nil
}

// astray returns how many of the bytes asked of each node went to another. A census
// misses pages that are being moved, so one node's lack counts only as far as
// another has too many.
func astray(asked map[int]int64, before, after Location) int64 {
	var lack, excess int64
	for node, n := range asked {
		lack += max(before.Nodes[node]+n-after.Nodes[node], 0)
	}
	for node, n := range after.Nodes {
		excess += max(n-before.Nodes[node]-asked[node], 0)
	}
	return min(lack, excess)
}

// touch faults in b from threads pinned to the nodes that are due to get it.
func (c *commit) touch(b []byte, pages mmap.Pages) error {
	asked := map[int]int64{}
	for _, node := range c.nodes {
		var err error
		fault := func() {
			err = c.stripes(b, pages.Size(), func(part []byte, due int) error {
				if due != node {
					return nil
				}
				asked[node] += int64(len(part))
				return populate(part, pages)
			})
		}
		if RunOn(cpusNear(c.machine, node), fault) != nil {
			fault() // Without pinning too; the census tells what came of it.
		}
		if err != nil {
			return err
		}
	}
	c.state.Lock()
	defer c.state.Unlock()
	c.fresh = append(c.fresh, b)
	for node, n := range asked {
		c.asked[node] += n
	}
	return nil
}

// cpusNear returns the allowed CPUs of the node nearest to the given one.
func cpusNear(m *topology.Machine, node int) topology.Set {
	var best topology.Set
	distance := 0
	for _, n := range m.Nodes {
		cpus := n.CPUs.Intersect(m.AllowedCPUs)
		if d := m.Distance(n.ID, node); !cpus.Empty() && (best.Empty() || d < distance || n.ID == node) {
			best, distance = cpus, d
		}
	}
	return best
}
