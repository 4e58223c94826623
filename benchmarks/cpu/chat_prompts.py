"""Model-written chat prompts. Run it to print a training set: every form with every topic."""

import itertools

# None of these has a form or a topic of the training set.
EVALUATION = [
    "What should I think about before adopting a dog from a shelter?",
    "Write a Python function that checks whether a string is a palindrome, and explain it.",
    "Why did the printing press matter so much to Europe?",
    "Draft a polite email asking my landlord to repair the heating.",
    "How does a refrigerator keep food cold?",
    "I have a job interview tomorrow and I am nervous. Any advice?",
    "Describe a walk through an old harbour town at dawn.",
    "What is the difference between a virus and a bacterium?",
]

_FORMS = """Explain {} to a beginner.|What are the most important facts about {}?
Write a short story that involves {}.|Give me five tips about {}.|Write a poem about {}.
What are the pros and cons of {}?|Summarise the history of {}.|Why do people care about {}?
Write a letter to a friend about {}.|What are common mistakes concerning {}?
Make a study plan for learning about {}.|How might {} change in the next twenty years?
Write a dialogue in which two people argue about {}.|Make a quiz about {}, with answers.
Write some code that has to do with {}.|I am confused by {}. Can you help?
Write a news report about {}.|Give step-by-step instructions related to {}.
Tell a child about {}.|Write a product description connected with {}."""

_TOPICS = """photosynthesis,black holes,the Roman Empire,machine learning,baking bread,chess
climate change,the stock market,volcanoes,jazz,sorting algorithms,databases,sleep,running
democracy,electric cars,the human heart,gardening,photography,coffee,prime numbers,calculus
ancient Egypt,the internet,encryption,bees,ocean currents,meditation,public speaking,budgeting
learning Spanish,space travel,earthquakes,vaccines,genetics,Shakespeare,painting,football,camping
recycling,solar power,inflation,friendship,time management,video games,robots,dinosaurs,rainforests
the French Revolution,web design,unit testing,recursion,probability,geometry,nutrition,yoga
travelling in Japan,remote work,starting a business,marketing,taxes,cooking pasta,tea,bicycles
bridges,aeroplanes,trains,weather forecasting,the Moon,chemistry,electricity,magnets,memory,stress
parenting,school exams,libraries,films,playing the guitar,dancing,philosophy,ethics,law,farming
cities,rivers,mountains,deserts,whales,birds,cats,horses,smartphones,social media,privacy,Linux
spreadsheets,writing essays,grammar,architecture"""


def training_prompts() -> list[str]:
    forms, topics = _FORMS.replace("\n", "|").split("|"), _TOPICS.replace("\n", ",").split(",")
    return list(itertools.starmap(str.format, itertools.product(forms, topics)))


if __name__ == "__main__":
    print(*training_prompts(), sep="\n")
