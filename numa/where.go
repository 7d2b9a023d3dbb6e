package numa

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nearmem/nearmem/internal/procmaps"
	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
)

// A Location is the system's word on where some bytes are.
type Location struct {
	Nodes   map[int]int64 // bytes by node id
	Unknown int64         // bytes that are not resident, are being moved, or that the source cannot place

	// Source is "move_pages", "numa_maps" where that call is denied,
	// "QueryWorkingSetEx" on Windows, or "none" where the system cannot say at all
	// and every byte is unknown.
	Source string
}

// String returns a line such as "3 GiB on node 0, 8 KiB unknown (source move_pages)".
func (l Location) String() string {
	var parts []string
	for _, node := range slices.Sorted(maps.Keys(l.Nodes)) {
		parts = append(parts, fmt.Sprintf("%s on node %d", units.Bytes(l.Nodes[node]), node))
	}
	if l.Unknown > 0 || parts == nil {
		parts = append(parts, units.Bytes(l.Unknown)+" unknown")
	}
	return fmt.Sprintf("%s (source %s)", strings.Join(parts, ", "), l.Source)
}

func (l Location) known() (n int64) {
	for _, bytes := range l.Nodes {
		n += bytes
	}
	return n
}

// Where reports where the bytes of b are. b may be any memory, and is neither
// touched nor moved.
//
// numa_maps counts whole mappings. For part of one that spans nodes or has
// holes, only the bytes that must be on a node are given to it.
func Where(b []byte) (Location, error) {
	b = sys.OffStack(b)
	at, err := askPages(b)
	if errors.Is(err, errors.ErrUnsupported) {
		if at, err = censusOf(b); err != nil {
			return Location{map[int]int64{}, int64(len(b)), "none"}, nil //nolint:nilerr // Not knowing is an answer.
		}
	}
	if err != nil {
		return Location{}, fmt.Errorf("numa: where: %w", err)
	}
	return at, nil
}

func askPages(b []byte) (Location, error) {
	at := Location{Nodes: map[int]int64{}, Source: sys.PageNodesCall}
	page, lo := sys.PageSize(), int(sys.Addr(b))
	hi := lo + len(b)
	nodes := make([]int32, min(len(b)/page+2, 4096))
	for addr := units.RoundDown(lo, page); addr < hi && lo < hi; {
		batch := nodes[:min(len(nodes), (hi-addr+page-1)/page)]
		if err := sys.PageNodes(uintptr(addr), batch); err != nil {
			return at, err
		}
		for _, node := range batch {
			if node >= 0 {
				at.Nodes[int(node)] += int64(min(addr+page, hi) - max(addr, lo))
			}
			addr += page
		}
	}
	at.Unknown = int64(len(b)) - at.known()
	return at, nil
}

// censusOf answers from numa_maps.
func censusOf(b []byte) (Location, error) {
	at := Location{Nodes: map[int]int64{}, Source: "numa_maps"}
	lo := sys.Addr(b)
	hi := lo + uintptr(len(b))
	mappings, err := procmaps.Placed("/proc/self", "maps", lo, hi)
	for _, m := range mappings {
		// It may have grown into a hole since its bounds were read.
		size := max(int64(m.End-m.Start), Location{Nodes: m.Nodes}.known())
		outside := size - (int64(min(m.End, hi)) - int64(max(m.Start, lo)))
		for node, n := range m.Nodes {
			if n > outside {
				at.Nodes[node] += n - outside
			}
		}
	}
	at.Unknown = int64(len(b)) - at.known()
	return at, err
}
