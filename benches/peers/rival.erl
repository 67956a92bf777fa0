%% Erlang's side. It takes the orders that benches/rig/work.rs lists. The actors are plain
%% processes, with no gen_server, link or monitor, which is the fastest that Erlang has.
-module(rival).
-export([host/0, serve/0]).

-define(HOST, 'host@127.0.0.1').

%% The tells between two looks at the clock.
-define(BATCH, 1000).

host() ->
    register(counter, spawn_opt(fun() -> counter(0) end, [{message_queue_data, off_heap}])).

serve() ->
    case io:get_line("") of
        eof ->
            halt();
        Line ->
            {Words, Numbers} = lists:splitwith(
                fun([First | _]) -> First > $9 end, string:lexemes(Line, " \n")
            ),
            Figures = obey(Words, [list_to_integer(Number) || Number <- Numbers]),
            io:format("= ~s~n", [[io_lib:format("~w ", [Figure]) || Figure <- Figures]]),
            serve()
    end.

obey(["settle"], [1]) ->
    [];
obey(["settle"], [2]) ->
    remote_counter(),
    [];
obey(["ring"], [Hops, Size]) ->
    Links = [spawn(fun() -> receive Next -> pass(N, Next) end end) || N <- lists:seq(0, Size - 1)],
    [Link ! Next || {Link, Next} <- lists:zip(Links, tl(Links) ++ [hd(Links)])],
    Began = nanos(),
    hd(Links) ! {Hops, 0, self()},
    Sum = Hops div Size * sum_below(Size),
    Sum = receive {sum, Found} -> Found end,
    [(nanos() - Began) / Hops];
obey(["spawn"], [Count]) ->
    {Before, Began} = {resident_bytes(), nanos()},
    Counters = spawn_counters(Count, []),
    %% Processes first run in the order they were spawned, so the last one's reply means all started.
    0 = ask(hd(Counters), 0),
    Nanos = (nanos() - Began) / Count,
    lists:foreach(fun(Counter) -> 1 = ask(Counter, 1) end, Counters),
    erlang:garbage_collect(),
    [Nanos, (resident_bytes() - Before) / length(Counters)];
obey(["remote_tell"], [Millis]) ->
    Counter = remote_counter(),
    {Before, Began} = {ask(Counter, 0), nanos()},
    Sent = tell_until(Counter, 0, Began + Millis * 1000000),
    Sum = Before + sum_below(Sent),
    Sum = ask(Counter, 0),
    [Sent, (nanos() - Began) / 1.0e9];
obey(["closed", "echo"], [_, 1, Millis]) ->
    {Counter, Began} = {remote_counter(), nanos()},
    Times = timed_echoes(Counter, Began, Began + Millis * 1000000, []),
    Seconds = (nanos() - Began) / 1.0e9,
    [length(Times), Seconds, lists:nth(length(Times) div 2 + 1, lists:sort(Times)) / 1.0e3];
obey(["closed", "echo"], [_, Callers, Millis]) ->
    {Counter, Began, Parent} = {remote_counter(), nanos(), self()},
    Caller = fun() -> Parent ! {calls, echoes(Counter, 0, Began + Millis * 1000000)} end,
    Pids = [spawn_link(Caller) || _ <- lists:seq(1, Callers)],
    Calls = lists:sum([receive {calls, Count} -> Count end || _ <- Pids]),
    [Calls, (nanos() - Began) / 1.0e9].

counter(Sum) ->
    receive
        {add, Number} ->
            counter(Sum + Number);
        {add, Number, From} ->
            From ! {sum, Sum + Number},
            counter(Sum + Number);
        {echo, Number, From} ->
            From ! {echo, Number + 1},
            counter(Sum)
    end.

pass(Number, Next) ->
    receive
        {1, Sum, Done} -> Done ! {sum, Sum + Number};
        {HopsLeft, Sum, Done} -> Next ! {HopsLeft - 1, Sum + Number, Done}
    end,
    pass(Number, Next).

spawn_counters(0, Counters) -> Counters;
spawn_counters(Left, Counters) -> spawn_counters(Left - 1, [spawn(fun() -> counter(0) end) | Counters]).

remote_counter() ->
    case rpc:call(?HOST, erlang, whereis, [counter]) of
        Counter when is_pid(Counter) ->
            Counter;
        _ ->
            timer:sleep(20),
            remote_counter()
    end.

ask(Counter, Number) ->
    Counter ! {add, Number, self()},
    receive {sum, Sum} -> Sum end.

echo(Counter, Number) ->
    Counter ! {echo, Number, self()},
    Next = Number + 1,
    Next = receive {echo, Found} -> Found end.

tell_until(Counter, Sent, End) ->
    case Sent rem ?BATCH =:= 0 andalso nanos() >= End of
        true ->
            Sent;
        false ->
            Counter ! {add, Sent},
            tell_until(Counter, Sent + 1, End)
    end.

echoes(Counter, Count, End) ->
    echo(Counter, Count),
    case nanos() >= End of
        true -> Count + 1;
        false -> echoes(Counter, Count + 1, End)
    end.

timed_echoes(_, Sent, End, Times) when Sent >= End ->
    Times;
timed_echoes(Counter, Sent, End, Times) ->
    echo(Counter, End - Sent),
    Now = nanos(),
    timed_echoes(Counter, Now, End, [Now - Sent | Times]).

sum_below(Count) -> Count * (Count - 1) div 2.

nanos() -> erlang:monotonic_time(nanosecond).

resident_bytes() ->
    {ok, Status} = file:read_file("/proc/self/status"),
    {match, [Size]} = re:run(Status, "VmRSS:\\s*(\\d+)", [{capture, all_but_first, list}]),
    list_to_integer(Size) * 1024.
