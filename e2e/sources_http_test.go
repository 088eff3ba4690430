package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// httpSources returns bootstrap_extensions with named sources.
func httpSources(secrets ...string) string {
	return "bootstrap_extensions: " + list(mapping("name: sources",
		"typed_config: "+mapping(`"@type": type.googleapis.com/sendling.secrets.v1.Sources`, "secrets: "+mapping(secrets...))))
}

func TestTheInjectorUsesANamedOAuth2Source(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"directly", "through a cluster"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			idp := &tokenEndpoint{t: t, clientSecret: newSecret(), life: 2 * time.Second}
			server, up := startUpstream(t, idp.ServeHTTP), startUpstream(t, nil)
			target := `url: "` + server.URL + `/token"`
			if way != "directly" {
				target = `url: "http://idp.test/token", connection: {cluster: idp}`
			}
			p := startProxy(t, bootstrap{
				listeners: []listener{{filters: bearerInjector("{name: api}")}},
				clusters:  []cluster{up.cluster(h1), {name: "idp", endpoints: []string{server.address()}}},
				fields: httpSources("api: {oauth2: " + mapping(target, "scopes: [read, write]",
					"client: {id: gateway, secret: {file: "+writeFile(t, "secret", idp.clientSecret)+"}}") + "}"),
			}.String())
			c, tokens := p.client(h1), make(map[time.Time]bool)
			eventually(t, "the token has been renewed twice", func() bool {
				sent := time.Now()
				c.get("/").want(t, http.StatusOK, "ok")
				expiry := idp.expiryOf(up.last(t))
				wantEqual(t, "the token had expired", sent.After(expiry), false)
				tokens[expiry] = true
				return len(tokens) > 2
			})
			wantEqual(t, "valid", p.stat("source.api.valid"), 1)
			wantEqual(t, "failures", p.stat("source.api.failures"), 0)
		})
	}
}

// exchangeServer trades one subject token for one access token.
type exchangeServer struct {
	*upstream
	deal atomic.Pointer[exchangeDeal]
}

type exchangeDeal struct{ subject, issued string }

func startExchangeServer(t *testing.T) *exchangeServer {
	s := new(exchangeServer)
	s.deal.Store(&exchangeDeal{newSecret(), newSecret()})
	s.upstream = startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		deal := s.deal.Load()
		if r.PostFormValue("grant_type") != "urn:ietf:params:oauth:grant-type:token-exchange" || r.PostFormValue("subject_token") != deal.subject ||
			r.PostFormValue("subject_token_type") != "urn:ietf:params:oauth:token-type:jwt" || r.PostFormValue("audience") != "plane" {
			http.Error(w, fmt.Sprintf(`{"error": "invalid_grant", "error_description": %q}`, r.PostFormValue("subject_token")), http.StatusBadRequest)
			return
		}
		_, _ = fmt.Fprintf(w, `{"access_token": %q, "token_type": "Bearer", "expires_in": 3600}`, deal.issued)
	})
	return s
}

func stsService(plane *controlPlane, url, file string) string {
	return "{google_grpc: " + mapping(`target_uri: "unix://`+plane.address+`"`, "stat_prefix: plane", "call_credentials: [{sts_service: "+mapping(
		`token_exchange_service_uri: "`+url+`"`, "audience: plane", "subject_token_path: "+file,
		`subject_token_type: "urn:ietf:params:oauth:token-type:jwt"`)+"}]") + "}"
}

func TestAnExchangedTokenOpensTheControlPlane(t *testing.T) {
	t.Parallel()
	for name, configure := range map[string]func(plane *controlPlane, url, file string) bootstrap{
		"sts_service": func(plane *controlPlane, url, file string) bootstrap {
			return bootstrap{fields: adsThrough(stsService(plane, url, file))}
		},
		"a named source": func(plane *controlPlane, url, file string) bootstrap {
			xds := plane.cluster(modeADS)
			xds.filters = bearerInjector("{name: plane-token}")
			return bootstrap{clusters: []cluster{xds}, fields: adsThrough(neverAgain) + ", " +
				httpSources(`plane-token: {token_exchange: {url: "`+url+`", audience: plane, subject_token: {file: `+file+`}}}`)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			plane, up, sts := startControlPlane(t), startUpstream(t, nil), startExchangeServer(t)
			file := writeFile(t, "token", sts.deal.Load().subject)
			plane.demandToken(sts.deal.Load().issued)
			pushVersion(plane, up, "1")
			p := startProxy(t, configure(plane, sts.URL, file).String())
			c := p.client(h1)
			waitServing(t, c, "1")
			wantEqual(t, "exchanges", len(sts.seen()), 1)

			next := &exchangeDeal{newSecret(), newSecret()}
			sts.deal.Store(next)
			plane.demandToken(next.issued)
			plane.stop()
			pushVersion(plane, up, "2")
			plane.start()
			swapFile(t, file, next.subject)
			waitServing(t, c, "2")
		})
	}
}

func TestSTSServiceSaysWhyItHasNoTokenAndReplacesARefusedOne(t *testing.T) {
	t.Parallel()
	plane, up, sts := startControlPlane(t), startUpstream(t, nil), startExchangeServer(t)
	deal, file := sts.deal.Load(), writeFile(t, "token", newSecret())
	plane.demandToken(deal.issued)
	pushVersion(plane, up, "1")
	p := launchProxy(t, bootstrap{fields: adsThrough(stsService(plane, sts.URL, file))}.String())
	p.waitLog("source failed", "status 400 and error invalid_grant")
	p.waitLog("locked out", `cannot be called without token "plane.sts_service"`)
	swapFile(t, file, deal.subject)
	p.waitReady()

	next := &exchangeDeal{deal.subject, newSecret()}
	sts.deal.Store(next)
	plane.demandToken(next.issued)
	plane.stop()
	pushVersion(plane, up, "2")
	plane.start()
	waitServing(t, p.client(h1), "2")
}

func TestAMistakeInSTSServiceNamesItsOwnField(t *testing.T) {
	t.Parallel()
	config := bootstrap{fields: adsThrough(stsService(&controlPlane{address: socketPath(t)}, "sts/token", "token"))}.String()
	out, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "bootstrap.yaml", config)).CombinedOutput()
	if err == nil || !strings.Contains(string(out), "sts_service.token_exchange_service_uri: this is not a valid URL") {
		t.Errorf("error %v, and output: %s", err, out)
	}
}

func TestASourceSendsNoSecretThroughAnExposedCluster(t *testing.T) {
	t.Parallel()
	idp := &tokenEndpoint{t: t, clientSecret: newSecret(), life: time.Hour}
	refused, allowed := startUpstream(t, idp.ServeHTTP), startUpstream(t, idp.ServeHTTP)
	var clusters []cluster
	for name, server := range map[string]*upstream{"refused": refused, "allowed": allowed} {
		// This reaches the same server, and is no loopback address.
		clusters = append(clusters, cluster{name: name, endpoints: []string{strings.Replace(server.address(), "127.0.0.1", "0.0.0.0", 1)}})
	}
	grant := `{oauth2: {url: "https://idp.test/token", scopes: [read, write], client: {id: gateway, secret: {file: ` +
		writeFile(t, "secret", idp.clientSecret) + "}}, connection: {cluster: %s}}}"
	p := startProxy(t, bootstrap{clusters: clusters, fields: httpSources(
		"refused: "+fmt.Sprintf(grant, "refused"), "allowed: "+fmt.Sprintf(grant, "allowed, allow_plaintext: true"),
	)}.String())
	p.waitLog("source failed", "source=refused", "allow_plaintext")
	eventually(t, "the other has a token", func() bool { return p.stat("source.allowed.valid") == 1 })
	wantEqual(t, "requests", len(refused.seen()), 0)
}

func TestASourceThatNeedsItselfThroughAClusterIsRefused(t *testing.T) {
	t.Parallel()
	idp := startUpstream(t, nil).cluster(h1)
	idp.filters = bearerInjector("{name: api}")
	const through = `{url: {url: "http://idp.test/", connection: {cluster: up}}}`
	for secrets, isCycle := range map[string]bool{
		"api: " + through:                                                    true,
		"api: {from: inner}, inner: " + through:                              true,
		"api: {first_of: {sources: [" + through + ", " + through + "]}}":     true,
		"api: {first_of: {sources: [" + through + ", {file: first-token}]}}": false,
	} {
		config := bootstrap{clusters: []cluster{idp}, fields: httpSources(secrets)}.String()
		out, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "bootstrap.yaml", config)).CombinedOutput()
		if (err != nil) != isCycle || strings.Contains(string(out), `cluster "up" needs secret "api" through cluster "up"`) != isCycle {
			t.Errorf("%s: error %v, and output: %s", secrets, err, out)
		}
	}
}
