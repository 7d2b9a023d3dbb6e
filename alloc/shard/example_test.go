package shard_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/alloc/shard"
	"github.com/nearmem/nearmem/numa/team"
	"github.com/nearmem/nearmem/topology"
)

func Example() {
	m, err := topology.Synthetic("node:2 core:2") // Or topology.Probe.
	if err != nil {
		log.Fatal(err)
	}
	a, err := alloc.New(alloc.Options{Machine: m})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	ctx, file := context.Background(), strings.NewReader("header\x01\x01\x02\x02\x03\x03\x04\x04")
	y := make([]int, 4)
	matvec := func(y []int, rows []byte, stride int) { // The vector is all ones.
		for i := range y {
			y[i] = int(rows[i*stride] + rows[i*stride+1])
		}
	}

	t, err := team.New(m, team.Options{}) // One worker for each usable core.
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()
	plan := shard.NewPlan(a, t.Domains())
	defer plan.Close()
	w := plan.Add(shard.Tensor{Name: "w", From: file, Offset: 6, Rows: 4, RowBytes: 2, Layout: shard.Split})
	if err := plan.Commit(ctx); err != nil { // "node 1 is short by 3.2 GiB", before a page is touched.
		log.Fatal(err)
	}
	err = t.Run(func(k *team.Worker) { // One dispatch for a token, with barriers between operators.
		for part := range w.Parts(k) {
			matvec(y[part.Lo:part.Hi], part.Bytes, part.Stride)
		}
		k.Barrier()
	})

	fmt.Println(y, err)
	// Output: [2 4 6 8] <nil>
}

// Under a column split every domain computes a partial result for every row.
func ExampleSum() {
	m, err := topology.Synthetic("node:2 core:2") // Or topology.Probe.
	if err != nil {
		log.Fatal(err)
	}
	a, err := alloc.New(alloc.Options{Machine: m})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	t, err := team.New(m, team.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()

	const rows, cols = 3, 8
	plan := shard.NewPlan(a, t.Domains())
	defer plan.Close()
	w := plan.Add(shard.Tensor{
		Rows: rows, RowBytes: cols, Layout: shard.SplitColumns, BlockBytes: 1,
		Fill: func(row int, dst []byte) error {
			for i := range dst {
				dst[i] = byte(row + 1)
			}
			return nil
		},
	})
	if err := plan.Commit(context.Background()); err != nil {
		log.Fatal(err)
	}

	x := [cols]int{1, 2, 3, 4, 5, 6, 7, 8}
	partial := [][]int{make([]int, rows), make([]int, rows)} // One for each domain.
	y := make([]int, rows)
	err = t.Run(func(k *team.Worker) {
		for part := range w.Parts(k) {
			for row := part.Lo; row < part.Hi; row++ {
				for i, v := range x[part.ColLo:part.ColHi] {
					partial[k.Domain()][row] += v * int(part.Bytes[(row-part.Lo)*part.Stride+i])
				}
			}
		}
		shard.Sum(k, w, y, partial)
	})
	fmt.Println(y, err)
	// Output: [36 72 108] <nil>
}
