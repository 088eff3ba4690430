package e2e

import (
	"fmt"
	"net/http"
	"testing"
)

// issueTelltaleTokens answers with tokens that spell out who asked, and for what.
func issueTelltaleTokens(w http.ResponseWriter, r *http.Request) {
	id, secret, _ := r.BasicAuth()
	_, _ = fmt.Fprintf(w, `{"access_token": "%s/%s/%s", "expires_in": 3600}`, id, secret, r.PostFormValue("scope"))
}

func oauth2Injector(clientID, secretName, scope string) []string {
	return []string{injectorOf("overwrite: true", extension("oauth2", "http.injected_credentials.oauth2.v3.OAuth2",
		`token_endpoint: {uri: "http://idp.test/token", cluster: idp, timeout: 30s}`,
		"scopes: ["+scope+"]",
		"client_credentials: {client_id: "+clientID+", client_secret: {name: "+secretName+"}}"))}
}

func TestEachClusterGetsOnlyItsOwnOAuth2Token(t *testing.T) {
	t.Parallel()
	idp, secrets := startUpstream(t, issueTelltaleTokens), map[string]string{"one": newSecret(), "two": newSecret()}
	grants := []struct{ cluster, clientID, secretName, scope string }{
		{"first", "a", "one", "read"},
		{"same", "a", "one", "read"},
		{"scope", "a", "one", "write"},
		{"client", "b", "one", "read"},
		{"secret", "a", "two", "read"},
	}
	config := bootstrap{
		listeners: []listener{{routes: []string{"{match: {prefix: /}, route: {cluster_header: x-cluster}}"}}},
		secrets:   []string{staticToken("one", inline(secrets["one"])), staticToken("two", inline(secrets["two"]))},
	}
	upstreams := make(map[string]*upstream)
	for _, g := range grants {
		upstreams[g.cluster] = startUpstream(t, nil)
		config.clusters = append(config.clusters, cluster{
			name: g.cluster, endpoints: []string{upstreams[g.cluster].address()}, filters: oauth2Injector(g.clientID, g.secretName, g.scope),
		})
	}
	config.clusters = append(config.clusters, cluster{name: "idp", endpoints: []string{idp.address()}})
	p := startProxy(t, config.String())
	wantEqual(t, "tokens fetched before readiness, one of them shared", len(idp.seen()), len(grants)-1)

	for _, via := range []protocol{h1, h2} {
		c := p.client(via)
		for _, g := range grants {
			c.get("/", "X-Cluster", g.cluster, "Authorization", "theirs").want(t, 200, "ok")
			wantEqual(t, "authorization at "+g.cluster, fmt.Sprint(upstreams[g.cluster].last(t).Header.Values("Authorization")),
				fmt.Sprintf("[Bearer %s/%s/%s]", g.clientID, secrets[g.secretName], g.scope))
		}
	}
	wantEqual(t, "injected", p.stat("cluster.scope.credential_injector.injected"), 2)
}
