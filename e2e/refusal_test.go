package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

// revoker issues numbered tokens, and is an upstream that echoes bodies to those not yet revoked.
type revoker struct {
	idp, api        *upstream
	issued, revoked atomic.Int64
}

func startRevoker(t *testing.T) *revoker {
	r := new(revoker)
	r.idp = startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprintf(w, `{"access_token": "%s%d", "expires_in": 3600}`, secretMark, r.issued.Add(1))
	})
	r.api = startUpstream(t, func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		var number int64
		if _, _ = fmt.Sscanf(req.Header.Get("Authorization"), "Bearer "+secretMark+"%d", &number); number <= r.revoked.Load() {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		_, _ = w.Write(body)
	})
	return r
}

// startReplaying returns a proxy that replays, with the injector in the downstream or upstream chain.
func (r *revoker) startReplaying(t *testing.T, up protocol, upstreamChain bool) *proxy {
	filters := []string{injectorOf("overwrite: true",
		`{name: own, typed_config: {"@type": type.googleapis.com/sendling.injector.v1.Credential, secret: {name: api}, replay_on_401: true}}`)}
	in, api := listener{filters: filters}, r.api.cluster(up)
	if upstreamChain {
		in.filters, api.filters = nil, filters
	}
	return startProxy(t, bootstrap{listeners: []listener{in}, clusters: []cluster{api}, fields: `bootstrap_extensions: [{name: sources, typed_config: {
		"@type": type.googleapis.com/sendling.secrets.v1.Sources, secrets: {api: {url: {url: "` + r.idp.URL + `"}}}}}]`}.String())
}

func TestARefusedTokenIsFetchedAgain(t *testing.T) {
	t.Parallel()
	r := startRevoker(t)
	api := r.api.cluster(h1)
	api.filters = oauth2Injector("id", "client", "read")
	c := startProxy(t, bootstrap{
		listeners: []listener{{}},
		clusters:  []cluster{api, {name: "idp", endpoints: []string{r.idp.address()}}},
		secrets:   []string{staticToken("client", inline(newSecret()))},
	}.String()).client(h1)
	r.revoked.Store(1)
	c.get("/").want(t, 401, "")
	eventually(t, "a request with the next token", func() bool { return c.get("/").status == 200 })

	r.revoked.Store(2)
	for range 20 {
		c.get("/").want(t, 401, "")
	}
	wantEqual(t, "tokens issued", r.issued.Load(), 2)
}

func TestARefusedRequestIsReplayedOnce(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		for _, upstreamChain := range []bool{false, true} {
			r := startRevoker(t)
			c := r.startReplaying(t, up, upstreamChain).client(down)
			body := strings.Repeat("payload ", 20_000)
			r.revoked.Store(1)
			c.do(c.request("POST", "/", strings.NewReader(body))).want(t, 200, body)
			wantEqual(t, "requests upstream", len(r.api.seen()), 2)

			r.revoked.Store(100)
			c.get("/").want(t, 401, "")
			wantEqual(t, "requests upstream, with no new token to try", len(r.api.seen()), 3)
		}
	})
}

func TestABodyBeyondTheBufferLimitIsNotReplayed(t *testing.T) {
	t.Parallel()
	r := startRevoker(t)
	c := r.startReplaying(t, h1, false).client(h1)
	r.revoked.Store(1)
	c.do(c.request("POST", "/", strings.NewReader(strings.Repeat("x", 3<<20)))).want(t, 401, "")
	wantEqual(t, "requests upstream", len(r.api.seen()), 1)
	eventually(t, "the next token", func() bool { return r.issued.Load() == 2 })
}

func TestARefusalInTheMidstOfABodyLosesNoneOfIt(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		for _, upstreamChain := range []bool{false, true} {
			r, replayed := startRevoker(t), make(chan struct{})
			r.api = startUpstream(t, func(w http.ResponseWriter, req *http.Request) {
				if req.Header.Get("Authorization") == "Bearer "+secretMark+"1" {
					_, _ = req.Body.Read(make([]byte, 1))
					w.Header().Set("Connection", "close")
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				close(replayed)
				body, _ := io.ReadAll(req.Body)
				_, _ = w.Write(body)
			})
			c := r.startReplaying(t, up, upstreamChain).client(down)
			body, sender := io.Pipe()
			go func() {
				defer sender.Close()
				_, _ = io.WriteString(sender, "before ")
				select {
				case <-replayed:
					_, _ = io.WriteString(sender, "after")
				case <-t.Context().Done():
				}
			}()
			c.do(c.request("POST", "/", body)).want(t, 200, "before after")
		}
	})
}
