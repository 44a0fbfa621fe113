// held ADDRESS: makes HTTPS calls whose tls.Conn.Write never returns, as if its goroutine had lost the processor once
// the bytes were out. The reply, the Close and the exit of the process all overtake it.
package main

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
)

// A connection that stops its writer for good once `room` bytes have passed.
type held struct {
	net.Conn
	room int
}

func (conn *held) Write(bytes []byte) (int, error) {
	written, err := conn.Conn.Write(bytes)
	if conn.room -= written; conn.room < 0 {
		select {}
	}
	return written, err
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// At some depth it is Write that runs out of stack, and the runtime then starts it again.
//
//go:noinline
func descend(depth int, conn *tls.Conn, request []byte) {
	if depth == 0 {
		conn.Write(request)
	} else {
		descend(depth-1, conn, request)
	}
}

func post(id int, size int) []byte {
	body := fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"echo","arguments":{"message":%q}}}`,
		id, strings.Repeat("x", size))
	head := "POST /mcp HTTP/1.1\r\nHost: held\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
	return []byte(fmt.Sprintf(head, len(body), body))
}

func main() {
	address, config := os.Args[1], &tls.Config{InsecureSkipVerify: true}
	for depth := 0; depth < 64; depth++ {
		// The longer request takes two records.
		request := post(depth, depth%2*2000)
		socket := &held{must(net.Dial("tcp", address)), 1 << 20}
		conn := tls.Client(socket, config)
		must(0, conn.Handshake())
		socket.room = len(request)
		go descend(depth*2, conn, request)
		must(io.ReadAll(must(http.ReadResponse(bufio.NewReader(conn), nil)).Body))
		conn.Close()
	}
	// This one is never sent.
	conn := must(tls.Dial("tcp", address, config))
	conn.Close()
	conn.Write(post(-1, 0))
}
