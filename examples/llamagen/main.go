// Llamagen writes a Llama of about 1 GB with random Q8_0 weights, for timing.
//
//	llamagen FILE
package main

import (
	"log"
	"os"
	"strings"

	"github.com/nearmem/nearmem/examples/internal/ggufgen"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 || strings.HasPrefix(os.Args[1], "-") {
		log.Fatal("usage: llamagen FILE")
	}
	if _, err := ggufgen.Gigabyte.Write(os.Args[1]); err != nil {
		log.Fatal("llamagen: ", err)
	}
}
