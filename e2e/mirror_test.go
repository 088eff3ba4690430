package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestMirrors(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		copies := make(chan string, 16)
		primary := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.Copy(io.Discard, r.Body)
			_, _ = fmt.Fprint(w, n)
		})
		shadow := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.Copy(io.Discard, r.Body)
			copies <- fmt.Sprint(r.Host, r.RequestURI, " ", n, r.Header["Authorization"], r.Header["X-Copy"], r.Header["X-A"], r.Header["X-Drop-Me"])
			if r.URL.Path == "/stuck" {
				<-r.Context().Done()
			}
			w.WriteHeader(http.StatusInternalServerError)
		})
		mirrored := func(path, policy string) string {
			return "{match: {prefix: " + path + "}, route: {cluster: up, request_mirror_policies: [" + policy + "]}}"
		}
		token, shadowCluster := newSecret(), shadow.cluster(up)
		shadowCluster.name = "shadow"
		inQuery := injectorOf("overwrite: true", `{name: own, typed_config: {"@type": type.googleapis.com/sendling.injector.v1.Credential,
			secret: {name: token}, query: {name: key}}}`)
		p := startProxy(t, bootstrap{
			listeners: []listener{{
				filters: []string{injector("{name: token}"), inQuery},
				virtualHosts: []string{`{name: all, domains: ["*"], request_mirror_policies: [{cluster: shadow}], routes: ` + list(
					mirrored("/never", "{cluster: shadow, runtime_fraction: {default_value: {numerator: 0}}}"),
					mirrored("/named", "{cluster_header: x-to, disable_shadow_host_suffix_append: true}"),
					mirrored("/edited", `{cluster: shadow, host_rewrite_literal: other, request_headers_mutations: [
						{remove: x-a}, {remove_on_match: {key_matcher: {prefix: x-drop}}},
						{append: {header: {key: x-copy, value: "<%REQ(authorization)%%REQ(:method)%>"}}}]}`),
					"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}") + "}"},
			}},
			clusters: []cluster{primary.cluster(up), shadowCluster},
			secrets:  []string{staticToken("token", inline(token))},
		}.String())
		c := p.client(down)
		for _, tt := range []struct {
			path, to string
			size     int
			want     string
		}{
			{"/never", "", 1, ""},
			{"/named", "", 1, ""},
			{"/named", "shadow", 1, "site:80/named 1 [] [] [1] [1]"},
			{"/edited", "", 0, "other/edited 0 [] [<POST>] [] []"},
			{"/stuck", "", 0, "site-shadow:80/stuck 0 [] [] [1] [1]"},
			{"/large?a", "", 300_000, "site-shadow:80/large?a 300000 [] [] [1] [1]"},
		} {
			body := strings.NewReader(strings.Repeat("x", tt.size))
			c.do(c.request(http.MethodPost, tt.path, body, "Host", "site:80", "X-To", tt.to, "X-A", "1", "X-Drop-Me", "1")).want(t, 200, fmt.Sprint(tt.size))
			sent := primary.last(t)
			wantEqual(t, "the original", sent.Host+sent.Header.Get("Authorization")+sent.Header.Get("X-A"), "site:80"+token+"1")
			wantContains(t, "the original's target", sent.RequestURI, "key="+token)
			if tt.want != "" {
				wantEqual(t, "the copy", receive(t, "a copy", copies), tt.want)
			}
		}
		wantEqual(t, "copies", len(shadow.seen()), 4)
	})
}
