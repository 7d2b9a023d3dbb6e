package numa_test

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/windows"

	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/numa"
	"github.com/nearmem/nearmem/topology"
)

func TestPlacementIsVerifiedByPageQueries(t *testing.T) {
	m, err := topology.Probe()
	require.NoError(t, err)
	// A made-up second node makes a machine of one place its memory.
	missing := m.Nodes[len(m.Nodes)-1].ID + 1
	m.Nodes, m.AllowedNodes = append(m.Nodes, topology.Node{ID: missing, Memory: 1 << 30}), m.AllowedNodes.Union(topology.SetOf(missing))
	r, err := numa.Reserve(m, numa.On(0), 4<<20, numa.Options{})
	require.NoError(t, err)
	defer r.Close()
	require.NoError(t, r.Commit(0, 1<<20))
	assert.Equal(t, numa.VirtualAllocExNuma, r.Placement().Mechanism)
	at, err := numa.Where(r.Bytes())
	require.NoError(t, err)
	assert.Equal(t, numa.Location{Nodes: map[int]int64{0: 1 << 20}, Unknown: 3 << 20, Source: "QueryWorkingSetEx"}, at)

	if r, err = numa.Reserve(m, numa.On(missing), 1<<20, numa.Options{}); err == nil {
		defer r.Close()
		err = r.Commit(0, 1<<20)
	}
	assert.Error(t, err, "no page can be on that node")
}

func TestRunOnSetsGroupAffinity(t *testing.T) {
	m, err := topology.Probe()
	require.NoError(t, err)
	cpu := m.AllowedCPUs.Last()
	var affinity [2]uint64
	require.NoError(t, numa.RunOn(topology.SetOf(cpu), func() {
		_, _, _ = sys.Kernel32("GetThreadGroupAffinity").Call(uintptr(windows.CurrentThread()), uintptr(unsafe.Pointer(&affinity)))
	}))
	assert.Equal(t, [2]uint64{1 << (cpu % 64), uint64(cpu / 64)}, affinity)
}
