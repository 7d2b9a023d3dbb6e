package team_test

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/numa/team"
	"github.com/nearmem/nearmem/topology"
)

func Example() {
	m, err := topology.Probe()
	if err != nil {
		log.Fatal(err)
	}
	t, err := team.New(m, team.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()

	squares, reversed := make([]int, 6), make([]int, 6)
	err = t.Run(func(k *team.Worker) {
		lo, hi := k.Portion(len(squares))
		for i := lo; i < hi; i++ {
			squares[i] = i * i
		}
		k.Barrier() // The next loop reads what other workers wrote.
		for i := lo; i < hi; i++ {
			reversed[i] = squares[len(squares)-1-i]
		}
	})
	fmt.Println(reversed, err)
	// Output: [25 16 9 4 1 0] <nil>
}
