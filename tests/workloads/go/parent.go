// A client that takes the steps which its argument lists in JSON. lifecycle/parent.py describes them.
// With the argument "panic" it is a server that does so.
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
)

type step struct {
	Start, Run []string
	Connect    []any
	Cwd        string
}

const hello = `{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25",` +
	`"capabilities":{},"clientInfo":{"name":"parent","version":"1"}}}`

func start(s step) {
	server := exec.Command(s.Start[0], s.Start[1:]...)
	server.Dir = s.Cwd
	output, _ := server.StdoutPipe()
	input, _ := server.StdinPipe()
	if server.Start() != nil {
		return
	}
	fmt.Fprintln(input, hello)
	if replies := bufio.NewScanner(output); replies.Scan() {
		fmt.Fprintln(input, `{"jsonrpc":"2.0","method":"notifications/initialized"}`)
		fmt.Fprintln(input, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"work"}}`)
		replies.Scan()
	}
	input.Close()
	server.Wait()
}

func main() {
	if os.Args[1] == "panic" {
		panic(os.Args[2])
	}
	var steps []step
	if err := json.Unmarshal([]byte(os.Args[1]), &steps); err != nil {
		panic(err)
	}
	for _, s := range steps {
		if s.Run != nil {
			tool := exec.Command(s.Run[0], s.Run[1:]...)
			tool.Dir = s.Cwd
			tool.Output()
		} else if s.Start != nil {
			start(s)
		} else if connection, err := net.Dial("tcp", fmt.Sprintf("%v:%v", s.Connect...)); err == nil {
			connection.Close()
		}
	}
}
