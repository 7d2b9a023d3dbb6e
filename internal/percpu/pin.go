// Package percpu lets a goroutine use data that belongs to its P without an
// atomic instruction, while another goroutine can still take that data over.
//
// It is the only package that reaches into the Go runtime.
package percpu

import _ "unsafe" // for go:linkname

// Pin keeps the goroutine on its P, unpreempted, and returns the P's id. Ids
// grow with GOMAXPROCS. The caller must not block before it calls Unpin.
// The runtime keeps both functions stable for outside users (go.dev/issue/67401).
//
//go:linkname Pin runtime.procPin
func Pin() int

// Unpin undoes Pin.
//
//go:linkname Unpin runtime.procUnpin
func Unpin()
