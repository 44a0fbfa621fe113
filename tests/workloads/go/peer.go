// A client and a server for Streamable HTTP on Go's standard library, which speaks HTTP/2 over TLS.
// With -url it behaves as ../sdk/client.py does, and otherwise as ../sdk/server.py.
package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

type object = map[string]any

var (
	url     = flag.String("url", "", "the server to call")
	ca      = flag.String("ca", "", "the certificate to trust")
	calls   = flag.Int("calls", 64, "echo calls")
	large   = flag.Int("large", 0, "also ask for this many bytes")
	style   = flag.String("http", "sse", "reply with sse or json")
	cert    = flag.String("cert", "", "the server's certificate")
	key     = flag.String("key", "", "the server's key")
	logDir  = flag.String("log", "", "a folder for the log of message bodies")
	logLock sync.Mutex
	input   = bufio.NewReader(os.Stdin)
	count   atomic.Int64
)

const revision = "2025-11-25"

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func announce(stage string, facts object) {
	facts["pid"] = os.Getpid()
	fmt.Printf("%s %s\n", stage, must(json.Marshal(facts)))
}

func pause(stage string, facts object) {
	announce(stage, facts)
	input.ReadString('\n')
}

func record(name string, body []byte) {
	if *logDir == "" {
		return
	}
	logLock.Lock()
	defer logLock.Unlock()
	file := must(os.OpenFile(filepath.Join(*logDir, name), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600))
	defer file.Close()
	must(fmt.Fprintf(file, "%s\n", body))
}

func handle(writer http.ResponseWriter, request *http.Request) {
	if request.Method != http.MethodPost {
		writer.WriteHeader(http.StatusMethodNotAllowed)
		return
	}
	body := must(io.ReadAll(request.Body))
	record("to_server.jsonl", body)
	var message struct {
		ID     json.RawMessage
		Method string
		Params struct {
			Arguments struct {
				Message string
				Size    int
			}
		}
	}
	must(0, json.Unmarshal(body, &message))
	var result object
	switch arguments := message.Params.Arguments; message.Method {
	case "initialize":
		writer.Header().Set("Mcp-Session-Id", fmt.Sprint("go-session-", count.Add(1)))
		info := object{"name": "reference", "version": "1.0.0"}
		result = object{"protocolVersion": revision, "capabilities": object{"tools": object{}}, "serverInfo": info}
	case "tools/list":
		schema := object{"type": "object"}
		result = object{"tools": []object{{"name": "echo", "inputSchema": schema}, {"name": "blob", "inputSchema": schema}}}
	case "tools/call":
		text := arguments.Message + strings.Repeat("0123456789", arguments.Size/10+1)[:arguments.Size]
		result = object{"content": []object{{"type": "text", "text": text}}}
	default:
		writer.WriteHeader(http.StatusAccepted)
		return
	}
	reply := must(json.Marshal(object{"jsonrpc": "2.0", "id": message.ID, "result": result}))
	record("to_client.jsonl", reply)
	if *style == "json" {
		writer.Header().Set("Content-Type", "application/json")
		writer.Write(reply)
	} else {
		writer.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintf(writer, "event: message\ndata: %s\n\n", reply)
	}
}

func server() {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	announce("listening", object{"port": listener.Addr().(*net.TCPAddr).Port})
	if *cert != "" {
		log.Fatal(http.ServeTLS(listener, http.HandlerFunc(handle), *cert, *key))
	}
	log.Fatal(http.Serve(listener, http.HandlerFunc(handle)))
}

func client() {
	pause("start", object{})
	transport := &http.Transport{ForceAttemptHTTP2: true}
	if *ca != "" {
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(must(os.ReadFile(*ca)))
	}
	session, protocol := "", ""
	send := func(method string, params object) {
		message := object{"jsonrpc": "2.0", "method": method, "params": params}
		if !strings.HasPrefix(method, "notifications/") {
			message["id"] = count.Add(1)
		}
		request := must(http.NewRequest(http.MethodPost, *url, bytes.NewReader(must(json.Marshal(message)))))
		request.Header.Set("Content-Type", "application/json")
		request.Header.Set("Accept", "application/json, text/event-stream")
		if session != "" {
			request.Header.Set("Mcp-Session-Id", session)
			request.Header.Set("Mcp-Protocol-Version", revision)
		}
		response := must(transport.RoundTrip(request))
		defer response.Body.Close()
		if body := must(io.ReadAll(response.Body)); response.StatusCode >= 300 {
			log.Fatalf("%s: %s %s", method, response.Status, body)
		}
		if session == "" {
			session, protocol = response.Header.Get("Mcp-Session-Id"), response.Proto
		}
	}
	pause("connected", object{})
	info := object{"name": "reference-client", "version": "1.0.0"}
	send("initialize", object{"protocolVersion": revision, "capabilities": object{}, "clientInfo": info})
	send("notifications/initialized", object{})
	send("tools/list", object{})
	texts := []string{"hello", "안녕하세요 🌍", `she said "yes" \ no`, strings.Repeat("X", 2048)}
	started := time.Now()
	for index := 0; index < *calls; index++ {
		send("tools/call", object{"name": "echo", "arguments": object{"message": texts[index%len(texts)]}})
	}
	seconds := time.Since(started).Seconds()
	if *large > 0 {
		send("tools/call", object{"name": "blob", "arguments": object{"size": *large}})
	}
	pause("done", object{"seconds": seconds, "protocol": protocol, "frames": []object{}})
}

func main() {
	flag.Parse()
	if *url != "" {
		client()
	} else {
		server()
	}
}
