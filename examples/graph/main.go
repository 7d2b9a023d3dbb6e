// Graph plans the buffers of a small network offline, and gives them one block.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/alloc/pack"
)

// The operators in the order they run. Each reads the outputs of earlier ones.
var graph = []struct {
	name   string
	bytes  int64
	inputs []int
}{
	{"input", 4096, nil}, {"norm", 4096, []int{0}}, {"up", 16384, []int{1}},
	{"activation", 16384, []int{2}}, {"down", 4096, []int{3}}, {"residual", 4096, []int{0, 4}},
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	// An output lives from its operator through its last reader.
	buffers := make([]pack.Buffer, len(graph))
	for step, op := range graph {
		buffers[step] = pack.Buffer{Start: int64(step), End: int64(step) + 1, Size: op.bytes}
		for _, input := range op.inputs {
			buffers[input].End = int64(step) + 1
		}
	}
	plan, err := pack.Solve(context.Background(), buffers, pack.Options{})
	if err != nil {
		return err
	}

	a, err := alloc.New(alloc.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.Close()) }()
	block, err := a.Alloc(int(plan.Size))
	if err != nil {
		return err
	}
	for step, op := range graph {
		clear(block.Bytes()[plan.Offsets[step]:][:op.bytes]) // The operator would write here.
	}
	fmt.Printf("%d outputs in %d bytes; no plan has fewer than %d\n", len(graph), plan.Size, plan.LowerBound)
	return block.Free()
}
